"""The `polypath` command."""

import gc


def main() -> None:
    # Imports make objects by the hundred thousand and no garbage, and are most of an easy query.
    gc.set_threshold(200_000)
    from polypath.cli.app import run

    run()
