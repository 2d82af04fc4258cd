// chat HOST:PORT QUESTION: prints the answer as it is generated.

#include <cstdlib>
#include <iostream>
#include <string>

#include "baton/v1/inference.grpc.pb.h"
#include "grpcpp/grpcpp.h"

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "Usage: chat HOST:PORT QUESTION\n";
    return 2;
  }
  const auto stub = baton::v1::Inference::NewStub(
      grpc::CreateChannel(argv[1], grpc::InsecureChannelCredentials()));

  baton::v1::ChatRequest request;
  baton::v1::ChatMessage* message = request.mutable_conversation()->add_messages();
  message->set_role("user");
  message->set_content(argv[2]);
  request.mutable_sampling()->set_temperature(0);
  request.mutable_sampling()->set_max_tokens(64);

  grpc::ClientContext context;
  if (const char* key = std::getenv("BATON_API_KEY")) {
    context.AddMetadata("authorization", std::string("Bearer ") + key);
  }
  const auto stream = stub->ChatStream(&context, request);
  for (baton::v1::Completion delta; stream->Read(&delta);) {
    for (const baton::v1::Choice& choice : delta.choices()) {
      std::cout << choice.text() << std::flush;
    }
  }
  std::cout << '\n';

  const grpc::Status status = stream->Finish();
  if (!status.ok()) std::cerr << status.error_message() << '\n';
  return status.ok() ? 0 : 1;
}
