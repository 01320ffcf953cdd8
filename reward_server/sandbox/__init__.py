"""A sandbox for untrusted Python, built on Landlock, seccomp and resource limits. It needs no root or namespaces.

A job is a picklable function without arguments. Three kinds of process take part in running one:

    worker ──starts once──▶ launcher ──forks for each job──▶ confined child

The worker is the verifier's process. It holds the data, and watches the child from outside.
    runner      `Sandbox`, the entry point: starts jobs, enforces their limits and retries them
    limits      one job's limits on time, threads and files
    shortage    detects that the machine itself ran out of processes or disk

The launcher is a fresh Python process, and its children inherit all its memory. So it never receives a job or a secret.
    launcher    forks and confines a child, which then reads and runs its job
    confine     the Landlock rules and the seccomp filter
    readable    which files a child may read
"""
