// UCX copies between the processes of a host with these calls. The sanitizers' own versions take
// the other process's addresses for this one's, and report them or crash on them.
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

ssize_t process_vm_readv(pid_t pid, const iovec* local, size_t num_local, const iovec* remote,
                         size_t num_remote, size_t flags) noexcept {
  return syscall(SYS_process_vm_readv, pid, local, num_local, remote, num_remote, flags);
}

ssize_t process_vm_writev(pid_t pid, const iovec* local, size_t num_local, const iovec* remote,
                          size_t num_remote, size_t flags) noexcept {
  return syscall(SYS_process_vm_writev, pid, local, num_local, remote, num_remote, flags);
}
