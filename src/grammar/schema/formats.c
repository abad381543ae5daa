/* Each follows its RFC, without the rare forms on which validators disagree, such as leap seconds and quoted
 * mail addresses. */
#include "grammar/schema/formats.h"

#include <string.h>

#include "base/memory.h"

#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define BY_FOUR "(0[48]|[2468][048]|[13579][26])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|(\\d\\d" BY_FOUR "|" BY_FOUR "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d+)?(Z|[-+]" CLOCK ")"
#define DURATION_TIME "T(\\d+H(\\d+M(\\d+S)?)?|\\d+M(\\d+S)?|\\d+S)"
#define DURATION "P((\\d+D|\\d+M(\\d+D)?|\\d+Y(\\d+M(\\d+D)?)?)(" DURATION_TIME ")?|" DURATION_TIME "|\\d+W)"

#define LABEL "[a-zA-Z0-9]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?"
#define HOST LABEL "(\\." LABEL ")*"
#define ATOM "[-\\w!#$%&'*+/=?^`{|}~]+"
#define EMAIL ATOM "(\\." ATOM ")*@" HOST
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define HEX "[0-9a-fA-F]"
#define H16 HEX "{1,4}"
#define LOW32 "(" H16 ":" H16 "|" IPV4 ")"
#define UP_TO(more) "(" H16 "(:" H16 "){0," #more "})?::"
#define IPV6                                                                                                 \
    "(((" H16 ":){6}|::(" H16                                                                                \
    ":){5}|" UP_TO(0) "(" H16 ":){4}|" UP_TO(1) "(" H16 ":){3}|" UP_TO(2) "(" H16 ":){2}|" UP_TO(3) H16      \
        ":|" UP_TO(4) ")" LOW32 "|" UP_TO(5) H16 "|" UP_TO(6) ")"

/* `wide` is more for a class: the letters beyond ASCII that an IRI may have. */
#define URI_CHAR(wide, more) "([-\\w.~!$&'()*+,;=" wide more "]|%" HEX HEX ")"
#define SEGMENTS(wide) "(/" URI_CHAR(wide, ":@") "*)*"
#define AUTHORITY(wide) "//(" URI_CHAR(wide, ":") "*@)?(" URI_CHAR(wide, "") "*|\\[" IPV6 "\\])(:\\d*)?"
#define PATH(wide, first)                                                                                    \
    "(" AUTHORITY(wide)                                                                                      \
        SEGMENTS(wide) "|(/" URI_CHAR(wide, ":@") "+|" URI_CHAR(wide, first) "+)" SEGMENTS(wide) "|/)?"
#define SUFFIX(wide) "(\\?" URI_CHAR(wide, ":@/?") "*)?(#" URI_CHAR(wide, ":@/?") "*)?"
#define ABSOLUTE(wide) "[a-zA-Z][-+.a-zA-Z0-9]*:" PATH(wide, ":@")
#define REFERENCE(wide) "(" ABSOLUTE(wide) "|" PATH(wide, "@") ")" SUFFIX(wide)
#define WIDE "\\u00A0-\\uD7FF"

#define POINTER "(/([^/~]|~[01])*)*"
#define VARIABLE "\\w+(\\.\\w+)*(:[1-9]\\d{0,3}|\\*)?"

const char *format_pattern(const char *name) {
    static const char *const formats[][2] = {
        {"date", DATE},
        {"time", TIME},
        {"date-time", DATE "T" TIME},
        {"duration", DURATION},
        {"email", EMAIL},
        {"idn-email", EMAIL},
        {"hostname", "(?=[-.\\w]{1,253}$)" HOST},
        {"idn-hostname", "(?=[-.\\w]{1,253}$)" HOST},
        {"ipv4", IPV4},
        {"ipv6", IPV6},
        {"uuid", HEX "{8}(-" HEX "{4}){3}-" HEX "{12}"},
        {"uri", ABSOLUTE("") SUFFIX("")},
        {"iri", ABSOLUTE(WIDE) SUFFIX(WIDE)},
        {"uri-reference", REFERENCE("")},
        {"iri-reference", REFERENCE(WIDE)},
        {"uri-template", "(" URI_CHAR("", ":@/?#") "|\\{[+#./;?&]?" VARIABLE "(," VARIABLE ")*\\})*"},
        {"json-pointer", POINTER},
        {"relative-json-pointer", "(0|[1-9]\\d*)(#|" POINTER ")"},
    };
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (strcmp(name, formats[i][0]) == 0) return formats[i][1];
    return NULL;
}
