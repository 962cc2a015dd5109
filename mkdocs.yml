site_name: kvferry
site_dir: build/site
use_directory_urls: false  # so that the pages also open as files
hooks: [docs/site/hooks.py]
exclude_docs: |
  /site/hooks.py
  __pycache__/
watch: [README.md, src]

theme:
  name: material
  font: false  # web fonts would be fetched from the network
  features: [navigation.sections, content.code.copy]
extra_css: [site/style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - attr_list
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_", "^__(await|enter|exit)__$"]
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true

nav:
  - Home: index.md
  - Library:
      - Your own engine: engines.md
      - Reliability: reliability.md
      - Configuration: configuration.md
      - Backends: backends.md
      - GPU memory: gpu-memory.md
      - NIXL and UCX: fabrics.md
      - Planners: planners.md
      - Security: security.md
  - Operations:
      - Running a fleet: operations.md
      - Routing by cache: routing.md
      - Logs, metrics and traces: observability.md
      - Operating vLLM: vllm-operations.md
      - Operating SGLang: sglang-operations.md
  - API reference:
      - kvferry: api/kvferry.md
      - kvferry.planning: api/planning.md
      - kvferry.backends: api/backends.md
      - kvferry.testing: api/testing.md
  - Serving:
      - vLLM: vllm.md
      - Requests in vLLM: vllm-requests.md
      - Streaming out of vLLM: vllm-streaming.md
      - Turns in vLLM: vllm-turns.md
      - Models in vLLM: vllm-models.md
      - SGLang: sglang.md
      - Models in SGLang: sglang-models.md
      - vLLM deployments: vllm-deployments.md
      - Model identity: identity.md
      - generate and serve: serve.md
      - Requests to serve: serve-api.md
  - Tools:
      - check: check.md
      - doctor: doctor.md
      - sweep: sweep.md
      - bench: bench.md
      - Deployment files: deployment-files.md
      - Models: models.md
  - Project:
      - Performance: performance.md
      - Contributing: contributing.md
