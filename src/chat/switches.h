/* Takes a request's wishes about thinking to the variables and values that one template knows. */
#pragma once

#include "chat/trial.h"

typedef struct {
    unsigned toggles;    /* a bit for each name by which the template turns thinking on and off */
    unsigned efforts;    /* a bit for each level of reasoning_effort that it names; 0 if it takes any */
    bool refuses_others; /* any other level is an error */
    int keeper;          /* the variable that keeps the reasoning of earlier turns, or -1 */
    bool forgets;        /* it drops that reasoning by default */
} Switches;

Switches switches_detect(const Trial *trial);

/* Sets the variables for the options' thinking, effort and keeping, and lays their kwargs over those. */
void switches_apply(Switches switches, const PromptOptions *options, json_t *variables);

/* For Rendering.would_keep_reasoning, from all variables of a rendering. NULL too if the loss was asked for.
 */
const char *switches_would_keep(Switches switches, const json_t *variables);
