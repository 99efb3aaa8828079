apiVersion: v2
name: elasticjob
description: A Kubernetes operator for elastic PyTorch jobs
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.29.0-0"
