# The three ways to link libvipl.
CFLAGS += -Wall -Wextra -Werror $(shell pkg-config --cflags vipl)

all: dynamic static all-static

dynamic: pingpong.o
	$(CC) -o $@ $< $(shell pkg-config --libs vipl)

static: pingpong.o
	$(CC) -o $@ $< $(patsubst -lvipl,-l:libvipl.a,$(shell pkg-config --static --libs vipl))

all-static: pingpong.o
	$(CC) -static -o $@ $< $(shell pkg-config --static --libs vipl)
