# Independent references and clients for the tests. `./dev` installs these into .env/test.
name: baton-test
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu=2
  - transformers=5.17
  - peft
  - tokenizers=0.23
  - jinja2=3.1
  - openai=2
  - grpcio
  - protobuf
  - grpcurl=1.9
  - httpx
  - openssl>=3.4
  - jsonschema=4
  - psutil
  - pytest=9
  - pytest-timeout
  - pytest-xdist
  - pyyaml
  - prometheus_client
  - ml_dtypes
  - pip
  - pip:
      - gguf==0.19.0
