apiVersion: v2
name: solace-agent-mesh-langgraph
description: Runs a LangGraph agent on Solace Agent Mesh and over A2A HTTP
type: application
# A release replaces this with its own version.
version: 2.0.0
# The first with a preStop sleep. The suffix admits versions such as 1.30.4-eks-a737599.
kubeVersion: ">=1.30.0-0"
keywords: [a2a, langgraph, solace, solace-agent-mesh]
annotations:
  artifacthub.io/license: Apache-2.0
