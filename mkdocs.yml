# `mkdocs serve` shows the manual. docs/hooks.py makes its home page.
site_name: cmae_reid
site_dir: build/site
theme: readthedocs
strict: true
hooks: [docs/hooks.py]
extra_css: [tables.css]
exclude_docs: "*.py"
validation:
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., plugins]
          options:
            heading_level: 3
            inherited_members: true
            separate_signature: true
            show_root_heading: true
            show_source: false
            docstring_options: {warnings: false}

nav:
  - Home: index.md
  - tutorial.md
  - sites.md
  - online.md
  - own-images.md
  - inputs.md
  - video.md
  - backbones.md
  - trackers.md
  - gallery.md
  - search.md
  - milvus.md
  - serve.md
  - export.md
  - torchreid.md
  - method.md
  - results.md
  - api.md
  - Command reference: commands.md
  - reference.md
  - glossary.md
  - architecture.md
  - contributing.md
