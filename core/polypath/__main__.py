from polypath.cli import main

main()
