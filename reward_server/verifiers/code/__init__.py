"""The `code` verifier: runs a response's program against a problem's tests. Start reading at `verifier`.

The program is untrusted. It must not read the tests or fake their verdict, so three processes take part:

    worker ──problem──▶ test process ◀──calls and values──▶ program's process
           ◀─reports──  (sandboxed)                         (sandboxed)

A script that reads standard input needs no test process: the worker compares its output.

The worker holds the whole row. It parses the code in it, and never executes any.
    verifier        starts the other two processes, and turns their reports into a reward
    problems        reads a row, in any data set's layout, into a problem
    analysis        reads and rewrites the tests' syntax tree
    source          extracts the program from a response
    run_code        the request and reply of the `/run_code` route

The test process holds the tests and the expected values, and trusts nothing that the program sends.
    harness         runs the tests
    pytest_plugin   runs those that are written for pytest or unittest
    guarded         the tests' proxy for the program's objects
    audit           catches operators that always agree, such as a faked `__eq__`
    compare         compares results with expected values (the worker uses it too)
    records         the problem that the worker sends, and the reports that it gets back

The program's process is sent only the program and a `ProgramSpec`.
    program         loads the program and serves the tests' calls

Both sandboxed processes run the code that joins them.
    connection      requests and replies, with mutable objects kept in step
    values          copies values, including those of NumPy, pandas and SymPy
    proxies         forwards operations on objects that cannot be copied
    environment     mirrors the tests' patches, seeds and variables in the program's process

Both are forked from one launcher (see `reward_server.sandbox`), which has imported these modules but holds no data.
"""
