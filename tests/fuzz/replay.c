/* Stands in for libFuzzer in an ordinary build: runs a target once on each file named. */
#include <stdio.h>

#include "fuzz.h"

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        Buffer input = {0};
        Error error;
        fprintf(stderr, "%s\n", argv[i]);
        CHECK(buffer_read_file(&input, argv[i], &error));
        LLVMFuzzerTestOneInput((const uint8_t *)buffer_text(&input), input.size);
        buffer_free(&input);
    }
    return 0;
}
