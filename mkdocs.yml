site_name: tiltlm
site_description: A fast decoding engine that steers a frozen language model
theme:
  name: readthedocs
extra_css: [tables.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc: {permalink: true}
nav:
  - index.md
  - tutorial.md
  - Guides:
      - which-control.md
      - page.md
      - tuning.md
      - own-attribute.md
      - conditional-steering.md
      - own-controls.md
      - summaries.md
      - embedding.md
      - adapters.md
      - deployment.md
  - Reference:
      - commands.md
      - python.md
      - api.md
      - requests.md
      - tools.md
      - presets.md
      - batch.md
      - server.md
      - responses.md
      - evaluation.md
      - bench.md
      - models.md
      - weights.md
      - scheduling.md
      - speculation.md
      - Controls:
          - controls.md
          - traits.md
          - vectors.md
          - probes.md
          - sentiment.md
          - guidance.md
          - pplm.md
          - constraints.md
          - verify.md
      - Files:
          - tables.md
          - corpora.md
          - heads.md
          - lexicons.md
      - glossary.md
  - Design:
      - engine.md
      - kernels.md
      - cpu.md
      - gpu.md
      - measurements.md
      - quality.md
      - papers.md
      - contributing.md
