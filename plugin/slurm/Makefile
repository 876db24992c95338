# The C module of the Slurm plugin. LUA must be the version that slurmctld loads.
LUA ?= 5.1
BUILD ?= build
PREFIX ?= /usr
SANITIZE ?= 0
# In a checkout, or in an installed wheel.
PROTO ?= $(firstword $(wildcard ../../proto/hpcpower_proto/v1/submit.proto ../../../../hpcpower_proto/v1/submit.proto))

CFLAGS ?= -O2 -g -D_FORTIFY_SOURCE=2 -fstack-protector-strong
LUA_CFLAGS ?= $(shell pkg-config --silence-errors --cflags lua$(LUA) || pkg-config --cflags lua)
WARNINGS := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wformat=2
FLAGS = -std=c11 -D_GNU_SOURCE -fPIC -fvisibility=hidden -isystem $(BUILD) $(LUA_CFLAGS) \
	$(shell pkg-config --cflags libnghttp2 libprotobuf-c) $(CPPFLAGS) $(CFLAGS)
LIBS = $(shell pkg-config --libs libnghttp2 libprotobuf-c)
ifeq ($(SANITIZE),1)
FLAGS += -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -fno-omit-frame-pointer
endif

SOURCES := shim.c grpc_client.c breaker.c reply.c
HEADERS := $(wildcard *.h)
STUBS := $(BUILD)/submit.pb-c.c
MODULE := $(BUILD)/hpcpower_shim.so

.PHONY: all install lint fuzz clean FORCE
all: $(MODULE)

# Rebuilds when another Lua or other flags are asked for.
$(BUILD)/flags: FORCE
	@mkdir -p $(BUILD)
	@echo '$(FLAGS)' | cmp -s - $@ || echo '$(FLAGS)' > $@

$(STUBS): $(PROTO)
	@mkdir -p $(BUILD)
	protoc-c --c_out=$(BUILD) -I$(dir $(PROTO)) $(PROTO)

# Lua's symbols come from the process that loads the module. nodelete: Slurm closes a Lua state at each reload.
$(MODULE): $(SOURCES) $(HEADERS) $(STUBS) $(BUILD)/flags
	$(CC) $(FLAGS) $(WARNINGS) -shared -Wl,-z,nodelete,-z,relro,-z,now $(LDFLAGS) -o $@ $(SOURCES) $(STUBS) $(LIBS)

$(BUILD)/fuzz_reply: fuzz_reply.c reply.c $(HEADERS) $(STUBS) $(BUILD)/flags
	$(CC) $(FLAGS) $(WARNINGS) $(LDFLAGS) -o $@ fuzz_reply.c reply.c $(STUBS) $(LIBS)

fuzz: $(BUILD)/fuzz_reply
	$<

install: $(MODULE)
	install -D -m 644 $(MODULE) $(DESTDIR)$(PREFIX)/lib/hpcpower/hpcpower_shim.so
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/hpcpower ../../lua/hpcpower.lua ../../lua/job_submit.lua
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/hpcpower/hpcpower ../../lua/hpcpower/*.lua

lint: $(STUBS)
	clang-format --dry-run --Werror *.c *.h
	cppcheck --quiet --error-exitcode=1 --std=c11 --enable=warning,style,performance,portability --inline-suppr *.c
	$(CC) $(FLAGS) $(WARNINGS) -Werror -fsyntax-only *.c

clean:
	rm -f $(MODULE) $(BUILD)/fuzz_reply $(BUILD)/flags $(BUILD)/submit.pb-c.[ch]
