# Installs collrs, packs it as a tarball, and builds the Python package's native files.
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
PACKAGE := $(BUILD)/package
DIST_NAME = collrs-$(VERSION)-$(shell uname -m)-linux

.PHONY: install dist python-files

$(OUT)/libcollrs.a: library ;

# Cargo's own shared library has no soname: passing one would compile the crate a second time. This
# is the same code, with the same exports.
$(PACKAGE)/$(SONAME): $(OUT)/libcollrs.a
	@mkdir -p $(@D)
	nm -D --defined-only $(OUT)/libcollrs.so | awk '{ print $$3 }' >$(@D)/exports
	{ echo '{ global:'; sed 's/$$/;/' $(@D)/exports; echo 'local: *; };'; } >$(@D)/exports.map
	sed 's/^/--require-defined=/' $(@D)/exports >$(@D)/exports.flags
	$(CC) -shared $(LDFLAGS) -o $@ -Wl,-soname,$(SONAME),--version-script=$(@D)/exports.map \
		-Wl,@$(@D)/exports.flags,--gc-sections,--strip-debug,-Bsymbolic-functions,--as-needed \
		-Wl,-z,defs,-z,now,-z,relro,-z,noexecstack $< $(SYSTEM_LIBRARIES)

# Empty: it lends NCCL's soname to the library that it depends on.
$(PACKAGE)/libnccl.so.2: $(PACKAGE)/$(SONAME)
	$(CC) -shared -nostdlib $(LDFLAGS) -o $@ -Wl,-soname,libnccl.so.2,-rpath,'$$ORIGIN/../..' \
		-Wl,--disable-new-dtags,--no-as-needed $<

$(PACKAGE)/redirect.so: src/bin/collrs/run/redirect.c
	@mkdir -p $(@D)
	$(CC) -shared -nostdlib -fPIC -fno-stack-protector -O1 $(WARNINGS) $(LDFLAGS) -o $@ $<

install: private ROOT = $(DESTDIR)$(PREFIX)
install: private LIB = $(ROOT)/$(LIBDIR)
install: $(PACKAGE)/libnccl.so.2 $(PACKAGE)/redirect.so
	$(if $(filter /%,$(LIBDIR)),$(error LIBDIR is relative to PREFIX, such as lib64))
	install -D -m 755 -t '$(ROOT)/bin' $(OUT)/collrs
	install -D -m 644 -t '$(ROOT)/include' include/collrs.h include/collrs.hpp
	install -D -m 644 -t '$(ROOT)/include/collrs/nccl' include/nccl.h
	install -D -m 644 -t '$(LIB)' $(OUT)/libcollrs.a
	install -m 755 $(PACKAGE)/$(SONAME) '$(LIB)/libcollrs.so.$(VERSION)'
	ln -sf libcollrs.so.$(VERSION) '$(LIB)/$(SONAME)'
	ln -sf $(SONAME) '$(LIB)/libcollrs.so'
	install -m 755 -t '$(LIB)' $(OUT)/libcollrs_mpi.so $(OUT)/libcollrs_jax.so
	install -D -m 755 -t '$(LIB)/collrs/nccl' $^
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

# pip makes python-files, through hatch_build.py.
PYTHON_INCLUDE ?= $(shell python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')
PYTHON_PACKAGE ?= python/collrs

$(PACKAGE)/_core.abi3.so: $(wildcard python/native/*) include/collrs.h | $(PACKAGE)/$(SONAME)
	$(CC) -std=gnu11 -shared -fPIC -fvisibility=hidden $(WARNINGS) -O2 $(LDFLAGS) -o $@ \
		-Iinclude -isystem '$(PYTHON_INCLUDE)' $(filter %.c,$^) $| -Wl,-rpath,'$$ORIGIN/lib'

# An install without the static library. A wheel holds no links, so the two that programs are linked
# against become copies.
python-files: private LIB = $(PYTHON_PACKAGE)/lib
python-files: $(PACKAGE)/_core.abi3.so
	rm -rf '$(LIB)'
	$(MAKE) -o library install DESTDIR= LIBDIR=lib PREFIX='$(PYTHON_PACKAGE)'
	install -m 755 $< '$(PYTHON_PACKAGE)'
	cd '$(LIB)' && mv libcollrs.so.$(VERSION) $(SONAME) && rm libcollrs.a && \
		for link in libcollrs.so collrs/nccl/libnccl.so; do cp --remove-destination $(SONAME) $$link; done
