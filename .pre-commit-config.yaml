# Install with `uvx pre-commit install`. The hooks run the project's own ruff and mypy, so they agree with .ci/run.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: uv run --extra dev ruff check --fix --force-exclude
        language: system
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: uv run --extra dev ruff format --force-exclude
        language: system
        types: [python]
        require_serial: true
      - id: mypy
        name: mypy
        entry: uv run --extra dev mypy
        language: system
        files: ^(fastpref|kernels)/.*\.py$
        pass_filenames: false
