/* C++ only: what the compiler hands to matchers. */
#pragma once

#include <xgrammar/xgrammar.h>

#include "grammar/utf8_filter.h"

struct Grammar {
    xgrammar::CompiledGrammar inner;
    std::shared_ptr<const Utf8Filter> utf8;
};
