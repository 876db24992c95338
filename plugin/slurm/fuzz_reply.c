/* Fuzzes the reply decoder: `make fuzz SANITIZE=1`, or under libFuzzer with -DLIBFUZZER -fsanitize=fuzzer. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "grpc_client.h"
#include "reply.h"
#include "submit.pb-c.h"

static unsigned long decoded;

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct reply reply;
    memset(&reply, 0xff, sizeof reply);
    if (reply_decode(data, size, &reply)) {
        decoded++;
        if (!memchr(reply.note, '\0', sizeof reply.note) || !memchr(reply.prefer, '\0', sizeof reply.prefer))
            abort();
    }
    return 0;
}

#ifndef LIBFUZZER
enum { ROUNDS = 200000, LONGEST_NOTE = 300 };

static size_t below(size_t bound) {
    return (size_t)random() % bound;
}

/* Seeded mutations of valid replies, for machines without libFuzzer. */
int main(void) {
    for (int turn = 0; turn < ROUNDS; turn++) {
        char note[LONGEST_NOTE + 1] = {0};
        memset(note, 'x', below(sizeof note));
        Hpcpower__V1__Annotation message = HPCPOWER__V1__ANNOTATION__INIT;
        message.note = note + below(sizeof note);
        message.prefer = note;
        message.reserve_w = (uint32_t)random();
        message.min_node_w = message.avg_node_w = message.max_node_w = message.upper_node_w = turn;

        uint8_t draft[3 * LONGEST_NOTE] = {0};
        size_t size = hpcpower__v1__annotation__pack(&message, draft + GRPC_PREFIX_BYTES);
        if (below(4) == 0)
            size = below(size + 20);
        draft[3] = (uint8_t)(size >> 8);
        draft[4] = (uint8_t)size;
        size = below(50) ? size + GRPC_PREFIX_BYTES : 1 + below(GRPC_PREFIX_BYTES);
        for (size_t changes = below(6); changes > 0; changes--)
            draft[below(size)] = (uint8_t)random();

        uint8_t *exact = malloc(size); /* so that the sanitizer sees a read past the end */
        if (!exact)
            return 1;
        LLVMFuzzerTestOneInput(memcpy(exact, draft, size), size);
        free(exact);
    }
    printf("decoded %lu of %d\n", decoded, ROUNDS);
    return 0;
}
#endif
