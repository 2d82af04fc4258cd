# Gives each worker of compose.yaml a GPU. From the repository's root:
#   BATON_CUDA=1 ./dev package
#   docker compose -f deploy/compose.yaml -f deploy/compose.cuda.yaml up --build
x-cuda: &cuda
  image: baton:0.1.0-cuda
  environment: {BATON_DEVICE: cuda}

services:
  worker-1:
    <<: *cuda
    build: {context: ../build/package, dockerfile: ../../deploy/Dockerfile.cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  worker-2:
    <<: *cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
