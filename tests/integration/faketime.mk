.PHONY: need-faketime

test-tools: need-faketime

need-faketime:
	@ls /usr/lib/*/faketime/libfaketimeMT.so.1 >/dev/null 2>&1 || { \
	{ command -v apt-get >/dev/null && test "$$(id -u)" = 0; } || \
	{ echo "libfaketime is needed. On Debian: sudo apt-get install libfaketime" >&2; exit 1; }; \
	echo "Installing libfaketime from Debian's packages"; \
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && mkdir -p "$$scratch/lists/partial" && \
	$(PRIVATE_APT) update && \
	DEBIAN_FRONTEND=noninteractive $(PRIVATE_APT) install --no-install-recommends libfaketime >/dev/null; }
