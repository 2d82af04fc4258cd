// The bytes of one accepted, non-blocking socket, in the clear or through TLS. No call waits. For
// one thread at a time, with SIGPIPE ignored or blocked.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

struct ssl_st;

namespace baton {

class TlsCredentials;

class SocketStream {
 public:
  enum class State : uint8_t { kOk, kNeedsInput, kNeedsRoom, kClosed };

  // A TLS record's most. A read of this size leaves nothing behind that the socket would not show.
  static constexpr size_t kReadBytes = size_t{16} << 10;

  struct Result {
    // With TLS, a read may need room and a write may need input, since either does the handshake.
    State state = State::kOk;
    size_t bytes = 0;
  };

  // `tls` may be null. The caller keeps the descriptor, and calls Finish before closing it.
  SocketStream(int descriptor, const TlsCredentials* tls);

  Result Read(std::span<char, kReadBytes> buffer);
  // What was not taken must be offered again.
  Result Write(std::string_view data);
  // Tells the peer that nothing more will be written.
  void EndWrites();
  // The same, and every later call finds the stream closed.
  void Finish();

  // Whether the client has shown a certificate that was verified.
  bool has_client_certificate() const;

 private:
  Result ResultOfTls(size_t bytes, bool ok);
  void SendCloseNotify();

  int descriptor_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> tls_;
  // After an error, or once it has been sent.
  bool omits_close_notify_ = false;
};

}  // namespace baton
