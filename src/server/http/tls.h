/* TLS settings for a listener, from PEM files. */
#pragma once

#include <openssl/ssl.h>

#include "base/error.h"

/* The values of --ssl-cert-reqs. */
typedef enum {
    CLIENT_CERTIFICATE_NONE,
    CLIENT_CERTIFICATE_OPTIONAL,
    CLIENT_CERTIFICATE_REQUIRED
} ClientCertificate;

/* Paths of PEM files. Without `certificate` there is no TLS. */
typedef struct {
    const char *certificate;
    const char *key, *key_password; /* NULL: in the certificate's file; not encrypted */
    const char *authorities;        /* that sign clients' certificates; or NULL */
    ClientCertificate client_certificate;
    const char *ciphers; /* for TLS 1.2, in OpenSSL's syntax; or NULL */
} TlsOptions;

/* The caller releases it with SSL_CTX_free. Messages name the flag and the file. */
SSL_CTX *tls_open(const TlsOptions *options, Error *error);
