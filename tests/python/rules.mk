# Tests and times the Python package, in the clients' environment.
# The top-level Makefile includes this.
#
#   make test-python TESTS='torch ray'     some of tests/python/test_*.py
#   make bench-python BENCH=ddp            see `benches/python.py --help`
#   make bench-llama BENCH=fsdp2           see `benches/llama.py --help`

.PHONY: python-environment test-python bench-python bench-llama

$(CLIENTS)/installed-for-python: tests/python/requirements.txt $(CLIENTS)/installed
	$(CLIENTS)/bin/pip install --quiet --no-compile --no-cache-dir --no-deps -r $<
	touch $@

client-environment: $(CLIENTS)/installed-for-python

python-environment: library client-environment
	COLLRS_BUILD_PROFILE=$(PROFILE) \
		$(CLIENTS)/bin/pip install --quiet --no-deps --no-build-isolation --force-reinstall .

test-python: python-environment fake-cuda
	PROFILE=$(PROFILE) $(CLIENTS)/bin/python -m unittest -v \
		$(if $(TESTS),$(TESTS:%=tests/python/test_%.py),tests/python/test_*.py)

test-clients: test-python

bench-python bench-llama: bench-%: python-environment
	benches/hosts/with-hosts 0 $(CLIENTS)/bin/collrs run -n 2 --bind -- \
		$(CLIENTS)/bin/python benches/$*.py $(BENCH)
