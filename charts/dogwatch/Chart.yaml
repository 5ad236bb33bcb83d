apiVersion: v2
name: dogwatch
description: A sharded notebook operator that moves work away from any replica whose watches stop working
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
keywords: [jupyter, kubeflow, notebooks, operator]
