/* C++ only. Keeps an output valid UTF-8. xgrammar lets broken sequences through, and the replacement
 * characters that they turn into would break a limit on length. */
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

class Utf8Filter {
  public:
    /* Which bytes may come next. 0 is between characters. */
    using State = int;

    explicit Utf8Filter(const std::vector<std::string> &tokens) {
        for (State state = 0; state < STATES; state++) {
            masks[state].resize((tokens.size() + 31) / 32);
            for (size_t id = 0; id < tokens.size(); id++)
                if (after(state, tokens[id]) != BROKEN) masks[state][id / 32] |= 1U << id % 32;
        }
    }

    /* Gives way if no token would be left, as when a limit on length falls inside a character. */
    void apply(State state, std::vector<uint32_t> &mask) const {
        uint32_t left = 0;
        for (size_t i = 0; i < mask.size() && !left; i++) left = mask[i] & masks[state][i];
        for (size_t i = 0; i < mask.size() && left; i++) mask[i] &= masks[state][i];
    }

    static State resume(State state, const std::string &token) {
        State next = after(state, token);
        return next == BROKEN ? WHOLE : next;
    }

  private:
    enum : State {
        WHOLE,
        ONE_MORE,
        TWO_MORE,
        THREE_MORE,
        AFTER_E0,
        AFTER_ED,
        AFTER_F0,
        AFTER_F4,
        STATES,
        BROKEN
    };

    static State after(State state, const std::string &bytes) {
        for (size_t i = 0; i < bytes.size() && state != BROKEN; i++)
            state = after(state, static_cast<unsigned char>(bytes[i]));
        return state;
    }

    static State after(State state, unsigned byte) {
        /* The narrow ranges rule out overlong forms, surrogates and values past U+10FFFF. */
        static constexpr struct {
            State from;
            unsigned low, high;
            State to;
        } moves[] = {
            {WHOLE, 0x00, 0x7F, WHOLE},         {WHOLE, 0xC2, 0xDF, ONE_MORE},
            {WHOLE, 0xE0, 0xE0, AFTER_E0},      {WHOLE, 0xED, 0xED, AFTER_ED},
            {WHOLE, 0xE1, 0xEF, TWO_MORE},      {WHOLE, 0xF0, 0xF0, AFTER_F0},
            {WHOLE, 0xF1, 0xF3, THREE_MORE},    {WHOLE, 0xF4, 0xF4, AFTER_F4},
            {ONE_MORE, 0x80, 0xBF, WHOLE},      {TWO_MORE, 0x80, 0xBF, ONE_MORE},
            {THREE_MORE, 0x80, 0xBF, TWO_MORE}, {AFTER_E0, 0xA0, 0xBF, ONE_MORE},
            {AFTER_ED, 0x80, 0x9F, ONE_MORE},   {AFTER_F0, 0x90, 0xBF, TWO_MORE},
            {AFTER_F4, 0x80, 0x8F, TWO_MORE},
        };
        for (const auto &move : moves)
            if (move.from == state && move.low <= byte && byte <= move.high) return move.to;
        return BROKEN;
    }

    std::array<std::vector<uint32_t>, STATES> masks;
};
