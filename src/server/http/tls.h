/* TLS settings for a listener, from PEM files. */
#pragma once

#include <openssl/ssl.h>

#include "server/server.h"

/* The caller releases it with SSL_CTX_free. Messages name the flag and the file. */
SSL_CTX *tls_open(const TlsOptions *options, Error *error);
