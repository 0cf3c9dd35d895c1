"""A script that confines itself with Linux's Landlock and seccomp, and then runs `program.py`.

Landlock lets it open only its working folder and, to read, Python's libraries. Seccomp allows only
the system calls that computing needs: none that makes a socket or a process, or sends a signal.
Neither needs root, and both work in Docker's default container. It imports nothing of Remask.
"""

import ctypes
import os
import resource
import site
import struct
import sys

_LARGEST_FILE = 1 << 24
_LIBRARIES = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo"]

# From linux/landlock.h and linux/prctl.h.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _PATH_BENEATH = 444, 445, 446, 1
_WRITE_FILE, _READ_FILE, _READ_FOLDER = 1 << 1, 1 << 2, 1 << 3
_EVERY_RIGHT = (1 << 13) - 1
_NO_NEW_PRIVILEGES = 38

# From seccomp.h and linux/sched.h. On ENOSYS, libc falls back to an older call that we can filter.
_ALLOW, _FAIL_WITH_ENOSYS, _MASKED_EQUAL = 0x7FFF0000, 0x00050000 | 38, 7
_CLONE_THREAD = 0x10000
_ALLOWED_CALLS = """
    read readv pread64 write writev pwrite64 lseek close dup dup2 dup3 ftruncate fsync pipe2
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64
    getcwd chdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2
    brk mmap mremap munmap mprotect madvise futex rseq set_robust_list sched_yield sched_getaffinity
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall alarm setitimer
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage
    poll ppoll select pselect6 getrandom uname sysinfo getpid gettid getuid geteuid getgid getegid
    exit exit_group
"""
# Each is allowed if an argument, under a mask, has a value.
_CONDITIONAL_CALLS = [
    ("clone", 0, _CLONE_THREAD, _CLONE_THREAD),
    # Before Linux 6.2, Landlock lets O_TRUNC empty a file that is opened only to read.
    ("openat", 2, os.O_TRUNC, 0),
    ("openat", 2, os.O_ACCMODE, os.O_WRONLY),
    ("openat", 2, os.O_ACCMODE, os.O_RDWR),
    # Copying a descriptor, and its flags. F_SETOWN would signal another process.
    *[("fcntl", 1, 0xFFFFFFFF, command) for command in (0, 1, 2, 3, 4, 1030)],
]


def main() -> None:
    seconds, memory, mark = int(sys.argv[1]), int(sys.argv[2]), sys.argv.pop()
    if sys.platform != "linux":
        raise OSError("it needs Linux")
    seccomp = ctypes.CDLL("libseccomp.so.2")
    _limit_resources(seconds, memory)
    _limit_files()
    _limit_system_calls(seccomp)
    with open("program.py", "rb") as file:  # noqa: PTH123 (pathlib would slow each start)
        code = compile(file.read(), "program.py", "exec")
    exec(code, {"__name__": "program"})
    os.mkdir(mark)  # noqa: PTH102 (a program that calls `exit(0)` never gets here)


def _limit_resources(seconds: int, memory: int) -> None:
    limits = {
        resource.RLIMIT_CPU: seconds,
        resource.RLIMIT_AS: memory,
        resource.RLIMIT_FSIZE: _LARGEST_FILE,
        resource.RLIMIT_CORE: 0,
    }
    for kind, most in limits.items():
        if not 0 <= resource.getrlimit(kind)[1] <= most:
            resource.setrlimit(kind, (most, most))


def _limit_files() -> None:
    libc = ctypes.CDLL(None, use_errno=True)

    def landlock(*arguments: int | bytes) -> int:
        words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
        if (result := libc.syscall(*words)) < 0:
            reason = os.strerror(ctypes.get_errno())
            raise OSError(f"it needs Linux 5.13 or later, with Landlock enabled ({reason})")
        return result

    # Not `sys.path`, where an editable install puts the user's own project.
    folders = [*_LIBRARIES, f"{sys.base_prefix}/{sys.platlibdir}", *site.getsitepackages()]
    rights = dict.fromkeys(folders, _READ_FILE | _READ_FOLDER)
    rights |= dict.fromkeys(["/etc/ld.so.cache", "/dev/urandom"], _READ_FILE)
    rights |= {"/dev/null": _READ_FILE | _WRITE_FILE, ".": _EVERY_RIGHT}
    ruleset = landlock(_CREATE_RULESET, struct.pack("=Q", _EVERY_RIGHT), 8, 0)
    for path in filter(os.path.exists, rights):
        place = os.open(path, os.O_PATH)
        landlock(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights[path], place), 0)
        os.close(place)
    libc.prctl(*map(ctypes.c_ulong, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
    landlock(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _limit_system_calls(seccomp: ctypes.CDLL) -> None:
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_FAIL_WITH_ENOSYS))

    def allow(name: str, condition: bytes | None = None) -> None:
        if (number := seccomp.seccomp_syscall_resolve_name(name.encode())) >= 0:  # on this CPU
            seccomp.seccomp_rule_add_array(rules, _ALLOW, number, int(bool(condition)), condition)

    for name in _ALLOWED_CALLS.split():
        allow(name)
    for name, argument, mask, value in _CONDITIONAL_CALLS:
        allow(name, struct.pack("=IIQQ", argument, _MASKED_EQUAL, mask, value))
    if error := seccomp.seccomp_load(rules):
        raise OSError(f"it needs seccomp ({os.strerror(-error)})")


if __name__ == "__main__":
    main()
