PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# The ROS wheels must never sit beside a sourced ROS; there the environment uses that one.
ifdef ROS_DISTRO
EXTRAS := train,teach,bags,export,onnxruntime,dev
VENV_FLAGS := --system-site-packages
else
EXTRAS := ros,train,teach,bags,export,onnxruntime,dev
endif

# The wheels set this once they have found their libraries. Another environment's must not count.
unexport _ROS_WHEELS_BOOTSTRAP_COMPLETE

.PHONY: setup demo test test-slow lint soak

setup: $(VENV)/installed

$(VENV)/installed: setup.py
	$(PYTHON) -m venv $(VENV_FLAGS) $(VENV)
	touch $(VENV)/COLCON_IGNORE
	$(BIN)/python -m pip install --editable ".[$(EXTRAS)]"
	touch $@

demo: setup
	$(BIN)/spidermesh demo

# Two workers with a thread each: the ROS tests mostly wait, and the models' tests compute.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=2 --dist=worksteal

test: setup
	$(PYTEST) -m "not slow"

test-slow: setup
	$(PYTEST) -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: setup
	$(BIN)/python scripts/soak.py
