/* Stops calling a daemon that wastes the controller's time. A failure that costs nothing is no reason to stop. */
#ifndef HPCPOWER_BREAKER_H
#define HPCPOWER_BREAKER_H

#include <stdbool.h>

struct breaker {
    double pause_s; /* what the next slow failure earns */
    double open_until_s;
};

bool breaker_allows(const struct breaker *breaker, double now_s);
void breaker_succeeded(struct breaker *breaker);
void breaker_failed_slowly(struct breaker *breaker, double now_s, double deadline_s);

#endif
