#!/usr/bin/env bash
# Usage: ci/python-environment.sh DIRECTORY REQUIREMENTS
# Creates a virtual environment with the packages in REQUIREMENTS, unless it is up to date.
. ci/lib.sh

cmp -s "$2" "$1/requirements.txt" && exit
ci/setup.sh python
log_info "Installing the Python packages of $2 into $1"
python3 -m venv --clear "$1"
"$1/bin/pip" install --quiet --disable-pip-version-check --requirement "$2"
cp "$2" "$1/requirements.txt"
