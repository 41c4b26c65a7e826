# Installs collrs, and packs it as a tarball or as wheels.
#
# cargo-c and maturin each package one product of one crate. An install is a command, three Rust
# libraries and two small ones in C, and a wheel adds an extension in C. So these rules lay out the
# files, hatchling makes a wheel of them, and auditwheel checks and tags it.
#
# No installed file holds PREFIX, so an install can be moved. LIBDIR is relative to it.

PREFIX ?= /usr/local
LIBDIR ?= lib

VERSION := $(shell sed -n '/^version = /{s/.*"\(.*\)"/\1/p;q}' Cargo.toml)
SONAME := libcollrs.so.0
SYSTEM_LIBRARIES := -lpthread -ldl -lm
# From LIBDIR back to the prefix.
UP = $(shell realpath -ms --relative-to='/$(LIBDIR)' /)
FILL = sed -e 's|@VERSION@|$(VERSION)|g' -e 's|@SONAME@|$(SONAME)|g' -e 's|@LIBDIR@|$(LIBDIR)|g' \
	-e 's|@UP@|$(UP)|g' -e 's|@SYSTEM_LIBRARIES@|$(SYSTEM_LIBRARIES)|g'
HOST_ARCH := $(shell uname -m)
DIST_NAME = collrs-$(VERSION)-$(HOST_ARCH)-linux
# For each processor, GCC with glibc 2.28.
MANYLINUX := build/manylinux

PACKAGE := $(BUILD)/package
PACKAGE_CC = $(CC)
# Where the command and the libraries for MPI and JAX come from.
LINKED = $(OUT)

.PHONY: install dist python-files wheels sdist

# The rule for a wheel sets this. The last link alone decides which glibc a file needs.
ifdef MANYLINUX_ARCH
PACKAGE := $(BUILD)/manylinux-$(MANYLINUX_ARCH)
PACKAGE_CC := $(abspath $(MANYLINUX))/$(MANYLINUX_ARCH)/bin/$(MANYLINUX_ARCH)-conda-linux-gnu-gcc
TRIPLE := $(MANYLINUX_ARCH)-unknown-linux-gnu
WITH_LINKER := --config 'target.$(TRIPLE).linker="$(PACKAGE_CC)"'
ifeq ($(MANYLINUX_ARCH),$(HOST_ARCH))
# So the usual build serves, and only the crates that end in a link are compiled again.
LINKED := $(PACKAGE)/$(PROFILE)
install: $(LINKED)/collrs
$(LINKED)/collrs: library
	$(CARGO) build $(CARGO_FLAGS) $(WITH_LINKER) --workspace --exclude collrs --target-dir $(PACKAGE)
	$(CARGO) rustc $(CARGO_FLAGS) --package collrs --bin collrs -- -C linker='$(PACKAGE_CC)'
	cp --remove-destination $(OUT)/collrs $@
	$(CARGO) build $(CARGO_FLAGS)
else
OUT := $(CARGO_TARGET_DIR)/$(TRIPLE)/$(PROFILE)
CARGO_FLAGS += --target $(TRIPLE) $(WITH_LINKER)
export CC_$(subst -,_,$(TRIPLE)) := $(PACKAGE_CC)
export AR_$(subst -,_,$(TRIPLE)) := $(PACKAGE_CC)-ar
endif
endif

$(OUT)/libcollrs.a: library ;

# Cargo's own shared library has no soname: passing one would compile the crate a second time. This
# is the same code, with the same exports.
$(PACKAGE)/$(SONAME): $(OUT)/libcollrs.a
	@mkdir -p $(@D)
	nm -D --defined-only $(OUT)/libcollrs.so | awk '{ print $$3 }' >$(@D)/exports
	{ echo '{ global:'; sed 's/$$/;/' $(@D)/exports; echo 'local: *; };'; } >$(@D)/exports.map
	sed 's/^/--require-defined=/' $(@D)/exports >$(@D)/exports.flags
	$(PACKAGE_CC) -shared $(LDFLAGS) -o $@ -Wl,-soname,$(SONAME),--version-script=$(@D)/exports.map \
		-Wl,@$(@D)/exports.flags,--gc-sections,--strip-debug,-Bsymbolic-functions,--as-needed \
		-Wl,-z,defs,-z,now,-z,relro,-z,noexecstack $< $(SYSTEM_LIBRARIES)

# Empty: it lends NCCL's soname to the library that it depends on.
$(PACKAGE)/libnccl.so.2: $(PACKAGE)/$(SONAME)
	$(PACKAGE_CC) -shared -nostdlib $(LDFLAGS) -o $@ -Wl,-soname,libnccl.so.2,-rpath,'$$ORIGIN/../..' \
		-Wl,--disable-new-dtags,--no-as-needed $<

$(PACKAGE)/redirect.so: src/bin/collrs/run/redirect.c
	@mkdir -p $(@D)
	$(PACKAGE_CC) -shared -nostdlib -fPIC -fno-stack-protector -O1 $(LDFLAGS) -o $@ $<

install: private ROOT = $(DESTDIR)$(PREFIX)
install: private LIB = $(ROOT)/$(LIBDIR)
install: $(PACKAGE)/libnccl.so.2 $(PACKAGE)/redirect.so
	$(if $(filter /%,$(LIBDIR)),$(error LIBDIR is relative to PREFIX, such as lib64))
	install -D -m 755 -t '$(ROOT)/bin' $(LINKED)/collrs
	install -D -m 644 -t '$(ROOT)/include' include/collrs.h include/collrs.hpp
	install -D -m 644 -t '$(ROOT)/include/collrs/nccl' include/nccl.h
	install -D -m 644 -t '$(LIB)' $(OUT)/libcollrs.a
	install -m 755 $(PACKAGE)/$(SONAME) '$(LIB)/libcollrs.so.$(VERSION)'
	ln -sf libcollrs.so.$(VERSION) '$(LIB)/$(SONAME)'
	ln -sf $(SONAME) '$(LIB)/libcollrs.so'
	install -m 755 -t '$(LIB)' $(LINKED)/libcollrs_mpi.so $(LINKED)/libcollrs_jax.so
	install -D -m 755 -t '$(LIB)/collrs/nccl' $(PACKAGE)/libnccl.so.2 $(PACKAGE)/redirect.so
	ln -sf ../../$(SONAME) '$(LIB)/collrs/nccl/libnccl.so'
	for file in pkgconfig/collrs.pc pkgconfig/collrs-nccl.pc cmake/collrs/collrsConfig.cmake \
			cmake/collrs/collrsConfigVersion.cmake; do \
		$(FILL) packaging/$${file##*/}.in | install -D -m 644 /dev/stdin '$(LIB)'/$$file || exit; \
	done

dist:
	rm -rf $(BUILD)/dist
	$(MAKE) install DESTDIR= PREFIX='$(abspath $(BUILD))/dist/$(DIST_NAME)'
	tar -czf build/$(DIST_NAME).tar.gz --owner=0 --group=0 --sort=name -C $(BUILD)/dist $(DIST_NAME)
	@echo 'Packed build/$(DIST_NAME).tar.gz'

# pip makes python-files, through hatch_build.py, which sets these for its Python.
PYTHON_INCLUDE ?= $(shell python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')
PYTHON_PACKAGE ?= python/collrs
EXTENSION ?= _core.abi3.so
EXTENSION_SOURCES := $(wildcard python/native/*.c)
EXTENSION_FLAGS = -std=gnu11 -Wall -Wextra -Iinclude -isystem '$(PYTHON_INCLUDE)' \
	$(if $(findstring abi3,$(EXTENSION)),-DPy_LIMITED_API=0x030B0000) \
	$(if $(FREE_THREADED_WHEEL),-DPy_GIL_DISABLED=1)

# An install without the static library. A wheel holds no links, so the two that programs are linked
# against become copies.
python-files: private LIB = $(PYTHON_PACKAGE)/lib
python-files:
	$(call need,$(BUILD_TOOLS) nm)rm -rf '$(LIB)' '$(PYTHON_PACKAGE)'/_core*.so
	$(MAKE) install DESTDIR= LIBDIR=lib PREFIX='$(PYTHON_PACKAGE)'
	cd '$(LIB)' && mv libcollrs.so.$(VERSION) $(SONAME) && rm libcollrs.a && \
		for link in libcollrs.so collrs/nccl/libnccl.so; do cp --remove-destination $(SONAME) $$link; done
	$(PACKAGE_CC) $(EXTENSION_FLAGS) -O2 -shared -fPIC -fvisibility=hidden -pthread $(LDFLAGS) \
		-o '$(PYTHON_PACKAGE)/$(EXTENSION)' $(EXTENSION_SOURCES) '$(LIB)/$(SONAME)' -Wl,-rpath,'$$ORIGIN/lib'

# The wheel for 3.11 has the stable ABI, and serves every later Python that has the GIL.
WHEEL_PYTHONS ?= 3.10 3.11 3.13t 3.14t 3.15t
WHEEL_ARCHES ?= x86_64 aarch64
WHEELS := build/wheels
PYTHONS := build/pythons
WHEEL_TOOLS := build/wheel-tools

# conda-forge's specs would put this directory in the run path of every file.
$(MANYLINUX)/%/installed:
	$(call from_conda,gcc_impl_linux-$(*:x86_64=64)=15 sysroot_linux-$(*:x86_64=64)=2.28)
	rm -f $(@D)/lib/gcc/*/*/specs

$(PYTHONS)/%/installed:
	$(call from_conda,'python=$(*:t=).*=*_cp$(if $(filter 3.10 3.11 3.12,$*),ython,$(subst .,,$*))' pip)

$(WHEEL_TOOLS)/installed:
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet 'auditwheel>=6.4' build patchelf
	touch $@

.PRECIOUS: $(MANYLINUX)/%/installed $(PYTHONS)/%/installed

# They share a build, so they are made in turn.
wheels:
	rm -rf $(WHEELS)
	$(MAKE) -j1 sdist $(foreach arch,$(WHEEL_ARCHES),$(WHEEL_PYTHONS:%=wheel-$(arch)-%))
	@ls $(WHEELS)/*

sdist: $(WHEEL_TOOLS)/installed
	$(WHEEL_TOOLS)/bin/python -m build --quiet --sdist --outdir $(WHEELS)

# wheel-ARCH-PYTHON. One version of Python has the same headers on both processors, and with or
# without the GIL, so the usual Python of that version builds all four. auditwheel cannot be
# given another processor's tag, so it finds the tag, and the last line insists on 2.28.
define build_wheel
rm -rf $(BUILD)/$@
$(2) MAKEFLAGS= MANYLINUX_ARCH=$(1) _PYTHON_HOST_PLATFORM=linux-$(1) COLLRS_BUILD_PROFILE=$(PROFILE) \
	FREE_THREADED_WHEEL=$(filter %t,$@) $(<D)/bin/python -m pip wheel --quiet --wheel-dir $(BUILD)/$@ .
PATH="$(abspath $(WHEEL_TOOLS))/bin:$$PATH" auditwheel repair --only-plat \
	--wheel-dir $(BUILD)/$@ $(BUILD)/$@/*.whl
install -D -m 644 -t $(WHEELS) $(BUILD)/$@/*-manylinux_2_28_$(1).whl
endef

.SECONDEXPANSION:
WHEEL_NEEDS = $(PYTHONS)/$(*:t=)/installed $(WHEEL_TOOLS)/installed

wheel-x86_64-%: $$(WHEEL_NEEDS) $(MANYLINUX)/x86_64/installed
	$(call build_wheel,x86_64)

wheel-aarch64-%: $$(WHEEL_NEEDS) $(MANYLINUX)/aarch64/installed $(ARM_TOOLCHAIN)
	$(call build_wheel,aarch64,$(ARM_ENV))
