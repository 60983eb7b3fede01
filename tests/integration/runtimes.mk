RUNTIMES := javac node rustc go Rscript
WITH_RUNTIMES = PATH="$$PATH$(subst $() :,:,$(foreach each,$(RUNTIMES),:$(CURDIR)/.tools/$(each)/bin))"

.PHONY: test-runtimes need-runtimes

test-runtimes: need-runtimes .venv/.dev
	$(WITH_RUNTIMES) $(BIN)/python -m pytest -n 2 tests/integration/runtimes

need-runtimes: WITH_TOOLS = $(WITH_RUNTIMES)
need-runtimes:
	@command -v g++ >/dev/null || { echo "g++ is needed on the PATH. On Debian: sudo apt-get install g++" >&2; exit 1; }
	$(call NEED,javac,openjdk=17)
	$(call NEED,node,nodejs)
	$(call NEED,rustc,rust)
	$(call NEED,go,go-nocgo)
	$(call NEED,Rscript,r-base)
