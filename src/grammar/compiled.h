/* C++ only: what the compiler hands to matchers. */
#pragma once

#include <xgrammar/xgrammar.h>

struct Grammar {
    xgrammar::CompiledGrammar inner;
};
