"""Takes from a process everything but computing, reading libraries' code and writing to one folder."""

import contextlib
import errno
import fcntl
import mimetypes
import os
import resource
import socket
import termios

import pyseccomp
from landlock import FSAccess, Ruleset, landlock_abi_version
from landlock.plumbing import get_prctl, get_restrict_self

from reward_server.linux import load_seccomp_filter, memfd_create
from reward_server.sandbox.folders import MAX_FILE_BYTES
from reward_server.sandbox.readable import library_folders, readable_paths

# `mimetypes` raises if one of its tables exists and cannot be read, and openpyxl uses it as it is imported.
_SYSTEM_FILES = ("/etc/ld.so.cache", "/dev/urandom", *mimetypes.knownfiles)
_MAX_OPEN_FILES = 32
_THREAD_FLAGS = 0x10000 | 0x400  # CLONE_THREAD and CLONE_FILES
_TRUNCATE_ABI = 3  # before it, Landlock lets a process truncate a file that it may only read
# Combined here, as the first use of each combination is slow, and would be repeated in every child.
_READ = FSAccess.READ_FILE | FSAccess.READ_DIR
_READ_AND_WRITE_FILE = FSAccess.READ_FILE | FSAccess.WRITE_FILE | FSAccess.TRUNCATE
_OWN = _READ | _READ_AND_WRITE_FILE | FSAccess.MAKE_REG | FSAccess.REMOVE_FILE  # no link for the service to follow
_OWN_NESTED = _OWN | FSAccess.MAKE_DIR | FSAccess.REMOVE_DIR | FSAccess.REFER

# Every other call fails with EPERM: no sockets, processes, signals to others, or changes of mode, owner or time.
_CALLS = """
    read write readv writev pread64 pwrite64 lseek close dup dup2 dup3 pipe pipe2 sendfile
    open openat creat stat fstat lstat newfstatat statx access faccessat faccessat2 readlink readlinkat
    getdents64 getcwd chdir ftruncate fsync fdatasync unlink unlinkat rename renameat renameat2 umask
    brk mmap munmap mremap mprotect madvise mbind
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend sigaltstack alarm setitimer getitimer pause restart_syscall
    futex set_robust_list rseq sched_yield sched_getaffinity getcpu exit exit_group
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage getrlimit getrandom
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait sendto recvfrom getsockname
    getpid getppid gettid getuid geteuid getgid getegid sysinfo uname
"""
# Landlock cannot keep these to one folder. Where a run may make folders they succeed and do nothing, for `shutil.copy`.
_IGNORED_CALLS = ("chmod", "fchmod", "fchmodat", "utimensat", "listxattr", "llistxattr")


class Confinement:
    """Built once, for runs whose folders lie in `root`; `apply` is called in each child."""

    def __init__(self, root: str, with_packages: bool, package_data: tuple[str, ...]) -> None:
        if landlock_abi_version() < _TRUNCATE_ABI:
            raise OSError("this kernel's Landlock is older than that of Linux 6.2")
        self._folders, self._all_rights = library_folders(), FSAccess.all()
        self._files = [file for file in _SYSTEM_FILES if os.access(file, os.R_OK)]
        self._calls = {nested: _compiled(_call_filter(nested)) for nested in (False, True)}
        for bind in (get_prctl, get_restrict_self):
            bind()  # cached, so that no child has to look them up
        # A second layer narrows the libraries' folders to their code. It has too many rules to build for each run.
        self._code = Ruleset(FSAccess.READ_FILE | FSAccess.REFER)
        self._code.allow(root)
        for path in (*readable_paths(with_packages, package_data), *self._files, os.devnull):
            with contextlib.suppress(FileNotFoundError):  # it has just been uninstalled
                self._code.allow(path, rules=FSAccess.READ_FILE)

    def apply(self, folder: str, seconds: float, memory_mb: int, nested: bool = False) -> None:
        """`nested`: it may make folders inside its own."""
        for kind, limit in {
            resource.RLIMIT_AS: memory_mb * 2**20,
            resource.RLIMIT_CPU: int(seconds) + 2,  # in case the process that watches the time is held up
            resource.RLIMIT_FSIZE: MAX_FILE_BYTES,
            resource.RLIMIT_NOFILE: _MAX_OPEN_FILES,
            resource.RLIMIT_CORE: 0,
        }.items():
            resource.setrlimit(kind, (limit, limit))
        paths = Ruleset(self._all_rights)
        paths.allow(*self._folders, rules=_READ)
        paths.allow(*self._files, rules=FSAccess.READ_FILE)
        paths.allow(os.devnull, rules=_READ_AND_WRITE_FILE)
        paths.allow(folder, rules=_OWN_NESTED if nested else _OWN)
        paths.apply()
        self._code.apply()
        load_seccomp_filter(self._calls[nested])


def _compiled(calls: pyseccomp.SyscallFilter) -> bytes:
    """Compiles a filter once, as libseccomp's own `load` would do it again in every child."""
    with os.fdopen(memfd_create("filter"), "r+b", buffering=0) as file:
        calls.export_bpf(file)
        file.seek(0)
        return file.read()


def _call_filter(nested: bool) -> pyseccomp.SyscallFilter:
    calls = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.EPERM))

    def allow(name: str, *conditions: tuple[int, ...]) -> None:
        calls.add_rule(pyseccomp.ALLOW, name, *(pyseccomp.Arg(*condition) for condition in conditions))

    for name in _CALLS.split():
        allow(name)
    if nested:
        for name in ("mkdir", "mkdirat", "rmdir"):
            allow(name)
        for name in _IGNORED_CALLS:
            calls.add_rule(pyseccomp.ERRNO(0), name)
    # Threads, but no processes. A filter cannot read clone3's flags; on ENOSYS the C library turns to clone.
    # All threads share one table of open files, so that the limit on them holds and the watcher sees every one.
    allow("clone", (0, pyseccomp.MASKED_EQ, _THREAD_FLAGS, _THREAD_FLAGS))
    allow("close_range", (2, pyseccomp.EQ, 0))
    calls.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "clone3")
    # Its own limits: any may be read, and the stack's set, as recursive solutions do.
    allow("prlimit64", (0, pyseccomp.EQ, 0), (2, pyseccomp.EQ, 0))
    allow("prlimit64", (0, pyseccomp.EQ, 0), (1, pyseccomp.EQ, resource.RLIMIT_STACK))
    # asyncio's wake-up pair. Unlike a datagram socket, it cannot be aimed anywhere else.
    allow("socketpair", (0, pyseccomp.EQ, socket.AF_UNIX), (1, pyseccomp.MASKED_EQ, 0xF, socket.SOCK_STREAM))
    # Not F_SETOWN or its ioctl, which have the kernel signal another process.
    for command in (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL, fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC):
        allow("fcntl", (1, pyseccomp.EQ, command))
    # SQLite needs its locks to succeed. They lock nothing, or a program could hold a file that others read.
    allow("fcntl", (1, pyseccomp.EQ, fcntl.F_GETLK))
    for command in (fcntl.F_SETLK, fcntl.F_SETLKW):
        calls.add_rule(pyseccomp.ERRNO(0), "fcntl", pyseccomp.Arg(1, pyseccomp.EQ, command))
    for request in (termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD):
        allow("ioctl", (1, pyseccomp.EQ, request))
    return calls
