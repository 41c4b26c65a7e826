FABRIC := build/fabric

# Debian's packages are unpacked and not installed: qemu would displace other packages, and a kernel
# would become this machine's.
DEBIAN_debian := libfabric1 libfabric-dev libfabric-bin
DEBIAN_guest = qemu-system-x86 qemu-system-common qemu-system-data seabios libcapstone4 libfdt1 libpmem1 \
	libdaxctl1 libndctl6 libslirp0 libvdeplug2 libaio1 libbpf1 libfuse3-3 libjpeg62-turbo libpixman-1-0 \
	libpng16-16 liburing2 busybox-static $$(apt-cache depends linux-image-amd64 | sed -n 's/ *Depends: //p')

$(FABRIC)/debian/installed $(FABRIC)/guest/installed: $(FABRIC)/%/installed:
	rm -rf $(@D) && mkdir -p $(@D)
	cd $(@D) && download() { apt-get -qq download $(DEBIAN_$*); } && \
		{ download || { apt-get -qq update && download; }; }
	cd $(@D) && for package in *.deb; do dpkg -x $$package . && rm $$package || exit; done
	touch $@

$(FABRIC)/conda/installed:
	rm -rf $(@D)
	$(MICROMAMBA) create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge 'libfabric1=2.*'
	touch $@
