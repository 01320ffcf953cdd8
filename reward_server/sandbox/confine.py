"""The Landlock rules, seccomp filter and resource limits that confine a sandboxed process.

A confined process can compute, read libraries' code and write to one folder, and nothing else.
"""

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
from reward_server.sandbox.limits import MAX_FILE_BYTES
from reward_server.sandbox.readable import library_folders, readable_paths

# `mimetypes` raises if one of its tables exists and cannot be read, and openpyxl uses it as it is imported.
_SYSTEM_FILES = ("/etc/ld.so.cache", "/dev/urandom", *mimetypes.knownfiles)
_MAX_OPEN_FILES = 32
_THREAD_FLAGS = 0x10000 | 0x400  # CLONE_THREAD and CLONE_FILES
_TRUNCATE_ABI = 3  # before it, Landlock lets a process truncate a file that it may only read
# Combined here, as the first use of each combination is slow, and would be repeated in every child.
_READ = FSAccess.READ_FILE | FSAccess.READ_DIR
_READ_AND_WRITE_FILE = FSAccess.READ_FILE | FSAccess.WRITE_FILE | FSAccess.TRUNCATE
# A program may make no symbolic links, as the worker would follow them.
_WORKING_FOLDER = _READ | _READ_AND_WRITE_FILE | FSAccess.MAKE_REG | FSAccess.REMOVE_FILE
_WORKING_TREE = _WORKING_FOLDER | FSAccess.MAKE_DIR | FSAccess.REMOVE_DIR | FSAccess.REFER

# Every other call fails with EPERM: no sockets, processes, signals to others, or changes of mode, owner or time.
_ALLOWED_CALLS = """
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
# Landlock cannot restrict these to one folder. `shutil.copy` needs them, so with `subfolders` they succeed as no-ops.
_IGNORED_CALLS = ("chmod", "fchmod", "fchmodat", "utimensat", "listxattr", "llistxattr")


class Confinement:
    """The sandbox's rules, prepared once in the launcher so that each child can apply them quickly.

    The children's working folders must lie in `root`. See `Sandbox` for `with_packages` and `package_data`.
    """

    def __init__(self, root: str, with_packages: bool, package_data: tuple[str, ...]) -> None:
        if landlock_abi_version() < _TRUNCATE_ABI:
            raise OSError("this kernel's Landlock is older than that of Linux 6.2")
        self._folders, self._all_rights = library_folders(), FSAccess.all()
        self._files = [file for file in _SYSTEM_FILES if os.access(file, os.R_OK)]
        self._filters = {subfolders: _compiled(_call_filter(subfolders)) for subfolders in (False, True)}
        for bind in (get_prctl, get_restrict_self):
            bind()  # cached, so that no child has to look them up
        # A second ruleset hides the data files in the libraries' folders. It is too large to build for each run.
        self._code_only = Ruleset(FSAccess.READ_FILE | FSAccess.REFER)
        self._code_only.allow(root)
        for path in (*readable_paths(with_packages, package_data), *self._files, os.devnull):
            with contextlib.suppress(FileNotFoundError):  # it has just been uninstalled
                self._code_only.allow(path, rules=FSAccess.READ_FILE)

    def apply(self, folder: str, seconds: float, memory_mb: int, subfolders: bool = False) -> None:
        """Confine the calling process for good: limit its resources and system calls, and its writes to `folder`.

        `seconds` sets a backstop on CPU time, and `memory_mb` limits the address space. With `subfolders`, the process
        may make folders inside `folder`.
        """
        for kind, limit in {
            resource.RLIMIT_AS: memory_mb * 2**20,
            resource.RLIMIT_CPU: int(seconds) + 2,  # a backstop, in case the worker's own timer is delayed
            resource.RLIMIT_FSIZE: MAX_FILE_BYTES,
            resource.RLIMIT_NOFILE: _MAX_OPEN_FILES,
            resource.RLIMIT_CORE: 0,
        }.items():
            resource.setrlimit(kind, (limit, limit))
        paths = Ruleset(self._all_rights)
        paths.allow(*self._folders, rules=_READ)
        paths.allow(*self._files, rules=FSAccess.READ_FILE)
        paths.allow(os.devnull, rules=_READ_AND_WRITE_FILE)
        paths.allow(folder, rules=_WORKING_TREE if subfolders else _WORKING_FOLDER)
        paths.apply()
        self._code_only.apply()
        load_seccomp_filter(self._filters[subfolders])


def _compiled(calls: pyseccomp.SyscallFilter) -> bytes:
    """Compile a seccomp filter to BPF bytes, as libseccomp's own `load` would compile it again in every child."""
    with os.fdopen(memfd_create("filter"), "r+b", buffering=0) as file:
        calls.export_bpf(file)
        file.seek(0)
        return file.read()


def _call_filter(subfolders: bool) -> pyseccomp.SyscallFilter:
    """Build the seccomp filter that lists the system calls a program may make."""
    calls = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.EPERM))

    def allow(name: str, *conditions: tuple[int, ...]) -> None:
        calls.add_rule(pyseccomp.ALLOW, name, *(pyseccomp.Arg(*condition) for condition in conditions))

    for name in _ALLOWED_CALLS.split():
        allow(name)
    if subfolders:
        for name in ("mkdir", "mkdirat", "rmdir"):
            allow(name)
        for name in _IGNORED_CALLS:
            calls.add_rule(pyseccomp.ERRNO(0), name)
    # Threads, but no processes. A filter cannot read clone3's flags; on ENOSYS the C library turns to clone.
    # All threads share one table of open files, so that the limit on them holds and the worker sees every one.
    allow("clone", (0, pyseccomp.MASKED_EQ, _THREAD_FLAGS, _THREAD_FLAGS))
    allow("close_range", (2, pyseccomp.EQ, 0))
    calls.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "clone3")
    # A program may read its own limits, and set the one on its stack, as recursive solutions do.
    allow("prlimit64", (0, pyseccomp.EQ, 0), (2, pyseccomp.EQ, 0))
    allow("prlimit64", (0, pyseccomp.EQ, 0), (1, pyseccomp.EQ, resource.RLIMIT_STACK))
    # asyncio needs a socket pair. Unlike a datagram socket, a stream pair cannot send anywhere else.
    allow("socketpair", (0, pyseccomp.EQ, socket.AF_UNIX), (1, pyseccomp.MASKED_EQ, 0xF, socket.SOCK_STREAM))
    # F_SETOWN and its ioctl are left out, as they have the kernel signal another process.
    for command in (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL, fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC):
        allow("fcntl", (1, pyseccomp.EQ, command))
    # SQLite needs its locks to succeed. They lock nothing, or a program could hold a file that others read.
    allow("fcntl", (1, pyseccomp.EQ, fcntl.F_GETLK))
    for command in (fcntl.F_SETLK, fcntl.F_SETLKW):
        calls.add_rule(pyseccomp.ERRNO(0), "fcntl", pyseccomp.Arg(1, pyseccomp.EQ, command))
    for request in (termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD):
        allow("ioctl", (1, pyseccomp.EQ, request))
    return calls
