# The guest runs this machine's own systemd, D-Bus and PAM, so they are installed. Its kernel is only unpacked.
GUEST_PACKAGES := qemu-system-x86 systemd dbus dbus-user-session libpam-systemd

.PHONY: test-linux need-linux

# Each process boots one emulated guest, which keeps a core busy. Other load makes them several times slower.
test-linux: need-linux .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile tests/integration/linux

need-linux: .tools/guest/.fetched
	@test "$$(dpkg-query --show --showformat='$${db:Status-Status}\n' $(GUEST_PACKAGES) 2>&1 | sort -u)" = installed || { \
	test "$$(id -u)" = 0 || { echo "Run: sudo apt-get install $(GUEST_PACKAGES)" >&2; exit 1; }; \
	echo "Installing QEMU and systemd from Debian's packages"; \
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && mkdir -p "$$scratch/lists/partial" && \
	$(PRIVATE_APT) update && \
	DEBIAN_FRONTEND=noninteractive $(PRIVATE_APT) install --no-install-recommends $(GUEST_PACKAGES) >/dev/null; }

.tools/guest/.fetched:
	@test "$$(dpkg --print-architecture)" = amd64 || { echo "The guest needs Debian on amd64." >&2; exit 1; }
	@echo "Unpacking Linux and BusyBox from Debian's packages into $(@D)"
	rm -rf $(@D) && mkdir -p $(@D)
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && cd "$$scratch" && mkdir -p lists/partial && \
	$(PRIVATE_APT) update && \
	kernel=$$($(subst apt-get -qq,apt-cache,$(PRIVATE_APT)) depends linux-image-amd64 | sed -n 's/ *Depends: //p') && \
	$(PRIVATE_APT) download $$kernel busybox-static && \
	for package in *.deb; do dpkg --extract "$$package" "$(CURDIR)/$(@D)" || exit; done
	modules=$$(find $(@D) -type d -path '*/lib/modules/*' -prune) && \
	$$(find $(@D) -type f -path '*/bin/busybox') depmod -b "$${modules%/lib/modules/*}" "$${modules##*/}"
	touch $@
