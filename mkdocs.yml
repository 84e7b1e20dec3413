site_name: latewood
strict: true
use_directory_urls: false  # The pages then open from disk, without a server.
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_section_style: list
            extensions: [docs/griffe_options.py]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_bases: false

# docs/hooks.py generates index.md and api.md.
nav:
  - Overview: index.md
  - Getting started: [tutorial.md, guides.md, method.md, findings.md]
  - Data: [input.md, values.md, related-tables.md, databases.md, large-tables.md]
  - Modeling: [weights-and-metrics.md, intervals.md, forecasting.md, updating.md, scikit-learn.md, notebooks.md]
  - Deployment: [deploying.md, export.md, model-format.md]
  - Reference: [reference.md, api.md]
  - Project: [accuracy.md, performance.md, architecture.md]
