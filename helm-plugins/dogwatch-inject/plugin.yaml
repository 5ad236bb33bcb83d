# Helm 4 takes a post-renderer only as a plugin. This one needs dogwatch on PATH; see docs/wrap.md.
apiVersion: v1
type: postrenderer/v1
name: dogwatch-inject
version: 0.2.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: dogwatch
      args: [inject]
