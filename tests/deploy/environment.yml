# The programs that the deployment tests run. `./dev test` installs these into .env/deploy.
name: baton-deploy
channels:
  - conda-forge
  - nodefaults
dependencies:
  - kubernetes-helm=4.2
  - kubernetes-server=1.34
  - etcd=3.4
  - prometheus=2.34
  - docker-compose=5.5
  - bubblewrap=0.11
