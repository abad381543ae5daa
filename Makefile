# A thin front for CMake.
#
#   make            build build/nibble; installs nothing
#   make run        install what is missing, build, and serve MODEL on PORT, with any more FLAGS
#   make test       install what is missing, build, and run the tests that need no download
#   make test-real  compare real checkpoints with transformers; installs torch and downloads a model
#   make lint       check includes and formatting, and run clang-tidy, ruff and mypy
#   make package    install what is missing, and write a .deb, a tarball and a wheel for every GPU to dist/
#
# NIBBLE_CUDA=AUTO|ON|OFF, CUDA_ARCHS="90a;120" and NIBBLE_WERROR=ON|OFF go to CMake, which remembers them.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
BUILD ?= build
JOBS ?= $(shell nproc)

GIVEN = $(foreach name,NIBBLE_CUDA CUDA_ARCHS NIBBLE_WERROR,$(if $($(name)),-D$(name)="$($(name))"))
export NIBBLE_BINARY := $(abspath $(BUILD))/nibble

.PHONY: all configure run test test-real lint package clean setup-build setup-package setup-test setup-real setup-lint
.NOTPARALLEL:

all: configure
	cmake --build $(BUILD) -j $(JOBS) --target nibble

configure:
	@scripts/setup check
	cmake -G Ninja -S . -B $(BUILD) $(GIVEN)
	@BUILD=$(BUILD) scripts/setup gpu

run: setup-build all
	$(BUILD)/nibble serve "$(MODEL)" --port $(PORT) $(FLAGS)

test: setup-test all
	cmake --build $(BUILD) -j $(JOBS) --target unit_tests
	ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure --timeout 600
	.venv/bin/python -m pytest -n 2 --dist loadfile

test-real: setup-real all
	.venv-real/bin/python -m pytest tests/real

lint: setup-lint configure
	scripts/lint $(BUILD) $(JOBS)

# Code for one architecture also runs on the later ones of its generation, such as 80 on 86 and 89.
package: setup-package
	$(MAKE) all BUILD=$(BUILD)-package NIBBLE_CUDA=$(or $(NIBBLE_CUDA),ON) CUDA_ARCHS="$(or $(CUDA_ARCHS),80;90a;100;120)"
	PYTHON=/usr/bin/python3 scripts/package $(BUILD)-package dist

clean:
	rm -rf $(BUILD) $(BUILD)-package dist

setup-build setup-package setup-test setup-real setup-lint:
	@scripts/setup $(@:setup-%=%)
