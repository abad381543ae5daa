#include "server/http/tls.h"

#include <openssl/err.h>
#include <string.h>

static bool explain(const char *flag, const char *path, const char *expected, Error *error) {
    unsigned long code = ERR_get_error();
    const char *cause =
        ERR_SYSTEM_ERROR(code) ? strerror(ERR_GET_REASON(code)) : ERR_reason_error_string(code);
    ERR_clear_error();
    return error_set(error, "%s %s: %s; expected %s", flag, path, cause ? cause : "unreadable", expected);
}

static bool load(SSL_CTX *tls, const TlsOptions *options, Error *error) {
    /* Without a password, OpenSSL would ask the terminal for one. */
    SSL_CTX_set_default_passwd_cb_userdata(tls, (void *)(options->key_password ? options->key_password : ""));
    if (SSL_CTX_use_certificate_chain_file(tls, options->certificate) != 1)
        return explain("--ssl-certfile", options->certificate, "a certificate chain in PEM form", error);
    const char *key = options->key ? options->key : options->certificate;
    if (SSL_CTX_use_PrivateKey_file(tls, key, SSL_FILETYPE_PEM) != 1 || SSL_CTX_check_private_key(tls) != 1)
        return explain(
            options->key ? "--ssl-keyfile" : "--ssl-certfile", key,
            "the certificate's private key in PEM form; see --ssl-keyfile and --ssl-keyfile-password", error);
    if (options->authorities && SSL_CTX_load_verify_file(tls, options->authorities) != 1)
        return explain("--ssl-ca-certs", options->authorities, "certificates in PEM form", error);
    if (options->ciphers && SSL_CTX_set_cipher_list(tls, options->ciphers) != 1)
        return explain("--ssl-ciphers", options->ciphers, "a list such as ECDHE+AESGCM", error);
    return true;
}

SSL_CTX *tls_open(const TlsOptions *options, Error *error) {
    static const int verification[] = {
        [CLIENT_CERTIFICATE_NONE] = SSL_VERIFY_NONE,
        [CLIENT_CERTIFICATE_OPTIONAL] = SSL_VERIFY_PEER,
        [CLIENT_CERTIFICATE_REQUIRED] = SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT,
    };
    static const unsigned char name[] = "nibble"; /* a verified session cannot be resumed without one */
    SSL_CTX *tls = SSL_CTX_new(TLS_server_method());
    CHECK(tls && SSL_CTX_set_min_proto_version(tls, TLS1_2_VERSION) &&
          SSL_CTX_set_session_id_context(tls, name, sizeof name));
    SSL_CTX_set_options(tls, SSL_OP_NO_RENEGOTIATION);
    SSL_CTX_set_verify(tls, verification[options->client_certificate], NULL);
    if (load(tls, options, error)) return tls;
    SSL_CTX_free(tls);
    return NULL;
}
