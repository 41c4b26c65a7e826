# Runs unmodified NCCL clients on collrs. The top-level Makefile includes this.

CLIENTS := build/clients/venv

.PHONY: client-environment test-clients

$(CLIENTS)/installed: tests/clients/requirements.txt
	python3 -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --no-compile --no-cache-dir --no-deps -r $<
	touch $@

client-environment: $(CLIENTS)/installed

test-clients: library client-environment
	PROFILE=$(PROFILE) $(CLIENTS)/bin/python -m unittest -v tests/clients/test_*.py
