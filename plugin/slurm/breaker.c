#include "breaker.h"

/* In deadlines. At the longest pause, a frozen daemon takes 1% of the controller's time. */
static const double FIRST_PAUSE = 5, LONGEST_PAUSE = 100;

bool breaker_allows(const struct breaker *breaker, double now_s) {
    return now_s >= breaker->open_until_s;
}

void breaker_succeeded(struct breaker *breaker) {
    breaker->pause_s = 0;
}

/* The first one in a row earns no pause. */
void breaker_failed_slowly(struct breaker *breaker, double now_s, double deadline_s) {
    breaker->open_until_s = now_s + breaker->pause_s;
    breaker->pause_s = breaker->pause_s > 0 ? 2 * breaker->pause_s : FIRST_PAUSE * deadline_s;
    if (breaker->pause_s > LONGEST_PAUSE * deadline_s)
        breaker->pause_s = LONGEST_PAUSE * deadline_s;
}
