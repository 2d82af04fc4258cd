#include "services/http/socket_stream.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <cerrno>
#include <utility>

#include "services/security/tls_credentials.h"

namespace baton {
namespace {

using Result = SocketStream::Result;
using State = SocketStream::State;

Result ResultOfSystemCall(ssize_t size, State blocked) {
  if (size > 0) return {.bytes = static_cast<size_t>(size)};
  return {.state = size < 0 && (errno == EAGAIN || errno == EINTR) ? blocked : State::kClosed};
}

}  // namespace

SocketStream::SocketStream(int descriptor, const TlsCredentials* tls)
    : descriptor_(descriptor), tls_(nullptr, SSL_free) {
  if (tls == nullptr) return;
  tls_.reset(SSL_new(tls->current()->server_context.get()));
  if (tls_ == nullptr || SSL_set_fd(tls_.get(), descriptor) != 1) {
    descriptor_ = -1;
    return;
  }
  SSL_set_mode(tls_.get(), SSL_MODE_ENABLE_PARTIAL_WRITE);
  SSL_set_accept_state(tls_.get());
}

Result SocketStream::Read(std::span<char, kReadBytes> buffer) {
  if (descriptor_ < 0) return {.state = State::kClosed};
  if (tls_ == nullptr) {
    return ResultOfSystemCall(recv(descriptor_, buffer.data(), buffer.size(), 0),
                              State::kNeedsInput);
  }
  size_t bytes = 0;
  const bool ok = SSL_read_ex(tls_.get(), buffer.data(), buffer.size(), &bytes) == 1;
  return ResultOfTls(bytes, ok);
}

Result SocketStream::Write(std::string_view data) {
  if (descriptor_ < 0) return {.state = State::kClosed};
  if (tls_ == nullptr) {
    return ResultOfSystemCall(send(descriptor_, data.data(), data.size(), MSG_NOSIGNAL),
                              State::kNeedsRoom);
  }
  size_t bytes = 0;
  const bool ok = SSL_write_ex(tls_.get(), data.data(), data.size(), &bytes) == 1;
  return ResultOfTls(bytes, ok);
}

void SocketStream::EndWrites() {
  SendCloseNotify();
  if (descriptor_ >= 0) shutdown(descriptor_, SHUT_WR);
}

void SocketStream::Finish() {
  SendCloseNotify();
  descriptor_ = -1;
}

bool SocketStream::has_client_certificate() const {
  return tls_ != nullptr && SSL_get0_peer_certificate(tls_.get()) != nullptr &&
         SSL_get_verify_result(tls_.get()) == X509_V_OK;
}

Result SocketStream::ResultOfTls(size_t bytes, bool ok) {
  if (ok) return {.bytes = bytes};
  const int error = SSL_get_error(tls_.get(), 0);
  // The thread's queue of errors would be taken for those of its next connection.
  ERR_clear_error();
  if (error == SSL_ERROR_WANT_READ) return {.state = State::kNeedsInput};
  if (error == SSL_ERROR_WANT_WRITE) return {.state = State::kNeedsRoom};
  if (error != SSL_ERROR_ZERO_RETURN) omits_close_notify_ = true;
  return {.state = State::kClosed};
}

void SocketStream::SendCloseNotify() {
  if (descriptor_ < 0 || tls_ == nullptr || std::exchange(omits_close_notify_, true)) return;
  // One try: a peer that has stopped reading does without.
  SSL_shutdown(tls_.get());
  ERR_clear_error();
}

}  // namespace baton
