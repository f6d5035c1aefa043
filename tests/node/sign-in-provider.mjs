// A real OpenID Connect provider on loopback. Usage: PORT CALLBACK_URL
// POST /disable/NAME disables an account.
import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const [port, callback] = process.argv.slice(2);
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
const disabled = new Set();
const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [{ client_id: "desk", client_secret: "a secret: with + and %20", redirect_uris: [callback], grant_types: ["authorization_code", "refresh_token"] }],
  rotateRefreshToken: true,
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  cookies: { keys: ["for tests only"] },
  pkce: { required: () => true },
  claims: { email: ["email", "email_verified"], profile: ["groups"] },
  // The stock pages load a font from the Internet.
  features: {
    devInteractions: { enabled: false },
    resourceIndicators: { enabled: true, getResourceServerInfo: () => ({ scope: "refunds operate", accessTokenFormat: "jwt" }) },
  },
  findAccount: (_, sub) => disabled.has(sub) ? undefined : ({
    accountId: sub,
    claims: () => ({ sub, email: `${sub}@example.com`, email_verified: true, groups: sub === "ada" ? ["finance"] : [] }),
  }),
});

async function logIn(request, response) {
  const { params, session } = await provider.interactionDetails(request, response);
  if (request.method === "GET" && !session) {
    response.setHeader("content-type", "text/html");
    return response.end('<form method="post"><input name="user"><button>Log in</button></form>');
  }
  const accountId = session?.accountId ?? new URLSearchParams(await text(request)).get("user");
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  if (params.resource) grant.addResourceScope(params.resource, params.scope);
  await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

const protocol = provider.callback();
const disable = (request, response) => response.end(String(disabled.add(request.url.split("/")[2]).size));
createServer((request, response) => ({ interaction: logIn, disable }[request.url.split("/")[1]] ?? protocol)(request, response))
  .listen(port, "127.0.0.1", () => console.log("listening"));
