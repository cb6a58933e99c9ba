# make             build/nginx, the module for it, and build/origin-limit
# make demo        show the module limiting requests; make run keeps serving
# make test        lints and all tests; make test-nginx also installs Test::Nginx for t/
# make bench       the benchmarks, or with AREAS="matrix storm" only those (AREAS=--help lists them)
# make soak        ten minutes of traffic and faults (SOAK=--help has the options), then the growth check
# make module      the module for NGINX=/usr/sbin/nginx [NGINX_SOURCE=DIR]; then make install
# make test-system   the system tests on NGINX=PATH, which must have CAPABILITIES="lua ..."
# make test-upgrade  a fleet of this version and the last release, which it builds
# make deb         a Debian package in build/deb; make rpm builds an RPM in build/rpm
# make test-install  tests each installation method
#
# Each target lists its missing packages (ci/packages.txt), then installs them.

MODULE := ngx_http_origin_limit_module.so
BUNDLED_OBJS := build/bundled/objs
TARGET_DIRECTORY := $(or $(CARGO_TARGET_DIR),target)
CARGO_TEST := cargo test --locked --workspace --features server
LIST_SKIPPED := --quiet --test system -- --list --ignored
# The capabilities of the bundled nginx are the default, in .cargo/config.toml.
DEBIAN_CAPABILITIES := gunzip lua redis7 slice stream
DEBIAN_MODULES := ndk_http_module.so ngx_http_lua_module.so ngx_stream_module.so
# The simulations start no nginx, and the other three test the tests or the page's script.
BUNDLED_ONLY_TESTS := $(addprefix fleet::,billing:: exactly_once:: fault_recovery:: message_faults:: metering:: \
	policy:: random_faults:: scripts:: slot_simulation:: traffic::) \
	soak::every_rule combinations::model_detects monitoring::page::
INSTALLED_NGINX = $(or $(NGINX),$(shell command -v nginx),/usr/sbin/nginx)
PYTHON_FILES := $(wildcard testbed/src/*.py)
RUN_TESTBED := cargo run --locked --release --package testbed --bin

# nginx parses NGINX as a list of inherited sockets, and make exports command-line variables.
unexport NGINX

# Most tests wait for a server, so there can be more threads than cores.
export RUST_TEST_THREADS ?= 8

.PHONY: all nginx demo run bench soak test lint test-module test-bundled test-debian test-nginx
.PHONY: test-system test-upgrade sdk
.PHONY: module install deb rpm test-install clean
# Cargo and nginx's own build use every core already.
.NOTPARALLEL:

all: nginx
	ci/build-module.sh $(BUNDLED_OBJS) build/$(MODULE)
	cargo build --locked --release --bin origin-limit
	install $(TARGET_DIRECTORY)/release/origin-limit build/

nginx:
	@ci/setup.sh build demo
	@ci/bundled-nginx.sh

demo: all
	@ci/demo.sh build/nginx build/$(MODULE)
	@$(RUN_TESTBED) storm-demo --quiet

bench: all
	@ci/setup.sh bench
# These areas run on Debian's nginx, for its Lua module.
ifneq ($(filter matrix redis language-models,$(or $(AREAS),matrix)),)
	ci/system-module.sh /usr/sbin/nginx build/system
endif
ifneq ($(filter language-models,$(or $(AREAS),language-models)),)
	@ci/python-environment.sh build/litellm testbed/litellm-requirements.txt
endif
	$(RUN_TESTBED) bench -- $(AREAS)

soak: all
	@ci/setup.sh soak
	$(RUN_TESTBED) soak -- $(SOAK)
	$(RUN_TESTBED) growth

run: all
	@ci/demo.sh build/nginx build/$(MODULE) --serve

test: lint test-bundled test-debian
	@ci/check-skipped.sh build/test/skipped-bundled.txt build/test/skipped-debian.txt

lint: nginx
	@ci/setup.sh lint
	npm ci --no-audit --no-fund
	cargo fmt --all --check
	shellcheck -x ci/*.sh .ci/run config config.make packaging/originlimit/prebuild
	node_modules/.bin/tsc --noEmit --allowJs --checkJs --strict --target es2022 src/api/page/*.js src/api/page/*.d.ts
	flake8 --max-line-length 100 $(PYTHON_FILES)
	mypy --strict --ignore-missing-imports --cache-dir build/mypy $(PYTHON_FILES)
	luacheck --quiet --std ngx_lua --exclude-files build node_modules $(TARGET_DIRECTORY) -- .
	NGINX_BUILD_DIR=$(abspath $(BUNDLED_OBJS)) cargo clippy --locked --workspace --all-targets --features nginx -- -D warnings

test-module: nginx
	PROFILE=dev ci/build-module.sh $(BUNDLED_OBJS) build/test/$(MODULE)

sdk:
	@ci/python-environment.sh build/sdk testbed/sdk-requirements.txt

test-bundled: test-module sdk
	@ci/setup.sh test
	ORIGIN_LIMIT_TEST_MODULE=build/test/$(MODULE) $(CARGO_TEST)
	@$(CARGO_TEST) $(LIST_SKIPPED) >build/test/skipped-bundled.txt
	@ci/test-nginx.sh build/nginx build/test/$(MODULE)

test-debian: export ORIGIN_LIMIT_TEST_CAPABILITIES = $(DEBIAN_CAPABILITIES)
test-debian: sdk
	@ci/setup.sh build test
	PROFILE=dev ci/system-module.sh /usr/sbin/nginx build/test/debian
	ORIGIN_LIMIT_TEST_NGINX=/usr/sbin/nginx ORIGIN_LIMIT_TEST_MODULE=build/test/debian/$(MODULE) \
	ORIGIN_LIMIT_TEST_PRELOAD="$(addprefix /usr/lib/nginx/modules/,$(DEBIAN_MODULES))" \
	$(CARGO_TEST) --test system -- $(addprefix --skip ,$(BUNDLED_ONLY_TESTS))
	@$(CARGO_TEST) $(LIST_SKIPPED) >build/test/skipped-debian.txt

test-system: export ORIGIN_LIMIT_TEST_CAPABILITIES = $(CAPABILITIES)
test-system: sdk
	@ci/setup.sh build test
	PROFILE=dev ci/system-module.sh "$(INSTALLED_NGINX)" build/test/system
	ORIGIN_LIMIT_TEST_NGINX="$(INSTALLED_NGINX)" ORIGIN_LIMIT_TEST_MODULE=build/test/system/$(MODULE) \
	$(CARGO_TEST) --test system -- $(FILTER)

test-upgrade: test-module
	@ci/setup.sh test
	ci/released-module.sh $(BUNDLED_OBJS) build/released/$(MODULE)
	ORIGIN_LIMIT_TEST_MODULE=build/test/$(MODULE) ORIGIN_LIMIT_TEST_RELEASED=build/released/$(MODULE) \
	$(CARGO_TEST) --test system fleet::rolling_upgrade -- --ignored

test-nginx: test-module
	@ci/test-nginx.sh build/nginx build/test/$(MODULE) --install

module:
	@ci/setup.sh build
	@ci/system-module.sh "$(INSTALLED_NGINX)" build/system

install:
	@ci/install.sh $(NGINX)

deb:
	@ci/setup.sh build deb
	@ci/deb.sh

rpm:
	@ci/setup.sh build rpm
	@ci/rpm.sh "$(INSTALLED_NGINX)"

test-install: nginx module deb
	@ci/test-install.sh

clean:
	rm -rf build node_modules $(TARGET_DIRECTORY)
