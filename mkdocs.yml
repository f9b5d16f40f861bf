site_name: jaxanalog
strict: true
theme: readthedocs
exclude_docs: "*.py"
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/doctests.py]
            docstring_options: {warn_missing_types: false}  # Settings come as **keywords.
            filters: ["!^_"]
            show_root_heading: true
            show_source: false
            show_bases: false
nav:
  - Start:
      - index.md
      - choosing.md
      - aihwkit.md
      - jax.md
      - limits.md
  - Hardware:
      - tiles.md
      - slicing.md
      - circuits.md
      - devices.md
      - noise.md
      - fitting.md
  - Training:
      - training.md
      - algorithms.md
      - hardware_aware.md
      - inference.md
      - models.md
      - pytorch.md
      - checkpoints.md
      - scaling.md
      - command.md
  - Designing:
      - design.md
      - costs.md
      - matrix.md
  - Looking inside:
      - diagnostics.md
      - probing.md
  - API:
      - api/core.md
      - api/devices.md
      - api/memories.md
      - api/optim.md
      - api/layers.md
      - api/design.md
      - api/tools.md
  - Background:
      - validation.md
      - performance.md
      - architecture.md
