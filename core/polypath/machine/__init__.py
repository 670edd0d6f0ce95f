"""The machine's cores and memory, and the processes that work on it.

BLAS, solvers, onnxruntime and plugins cannot be interrupted, and some hold the interpreter's lock.
So a time limit is kept from outside: the work is done by a worker process, which can be killed.

    capacity  how many cores and how much memory there are
    blas      holding BLAS to one thread
    channel   messages between two processes
    worker    the one way to start and end a process
    news      how work tells its caller what it has found so far
    jobs      a worker that runs one job on item after item
    calls     one function call in a worker, up to a deadline
"""
