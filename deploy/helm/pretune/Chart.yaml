apiVersion: v2
name: pretune
description: Tune GPU convolutions, GEMMs, pooling and attention once for a whole fleet
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
