apiVersion: v2
name: remask
description: A server for diffusion language models, on NVIDIA Triton
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
