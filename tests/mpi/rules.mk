# MPI and JAX programs under the stand-ins. HPCC and LAMMPS are Debian's, on its own Open MPI.

PEERS ?= build/peers

.PHONY: mpi-programs test-mpi bench-mpi

mpi-programs: $(foreach name,openmpi mpich impi petsc mpi4py,$(PEERS)/$(name)/installed)

$(PEERS)/petsc/installed:
	rm -rf $(@D)
	$(MICROMAMBA) create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge \
		$(PACKAGES_openmpi) 'petsc=3.*=real*'
	touch $@

$(PEERS)/mpi4py/installed:
	python3 -m pip install --quiet --upgrade --target $(@D) 'mpi4py>=4.1,<5'
	touch $@

test-mpi: library mpi-programs $(CLIENTS)/installed-for-python
	PROFILE=$(PROFILE) python3 -m unittest -v tests/mpi/test_*.py

bench-mpi: library mpi-programs $(CLIENTS)/installed-for-python
	PROFILE=$(PROFILE) python3 tests/mpi/bench.py $(BENCH)
