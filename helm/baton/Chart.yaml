apiVersion: v2
name: baton
description: An LLM inference cluster whose streams survive rollouts and lost workers
type: application
version: 0.1.0
appVersion: 0.1.0
# The router's preStop hook is Kubernetes' own sleep action, which is on from this version.
kubeVersion: ">=1.30.0-0"
keywords: [llm, inference, gpu]
