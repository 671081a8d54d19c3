# Sourced by the other scripts. Goes to the project's root.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

find_python() {
  local python
  for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python}; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  echo "Leaselet needs Python 3.11 or newer. Install it, or name yours: PYTHON=/path/to/python" >&2
  return 1
}

# use_environment FOLDER [EXTRA]: activates a virtual environment that has the project and that extra.
use_environment() {
  local folder=$1 extra=${2:-} python
  local stamp=$folder/.installed-${extra:-base}
  if [[ ! -x $folder/bin/pip ]]; then
    python=$(find_python)
    "$python" -m venv "$folder"
  fi
  if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing into $folder ..." >&2
    "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --editable ".${extra:+[$extra]}" >&2
    cp pyproject.toml "$stamp"
  fi
  export PATH=$PWD/$folder/bin:$PATH
}
